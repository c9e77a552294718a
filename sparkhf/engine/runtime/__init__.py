"""The process and node that a model runs on: devices, threads, memory and the node's cache."""
