"""What the tasks that generate text share: their options, prompts, decoding strategy, sampling and constraints."""
