"""What the tasks that generate text share: prompts, decoding rules and constraints."""
