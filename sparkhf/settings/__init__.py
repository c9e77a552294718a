"""Every setting, declared once as a pydantic field. A field is a Python keyword, a flag and a YAML key."""
