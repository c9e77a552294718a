"""Vector kernels for int8 on x86 CPUs, which llvmlite compiles on each node. No C compiler is needed.

`builder.py` is the small language that they are written in, and `compiler.py` turns them into functions.
"""
