"""What each trainable task is trained towards (its loss), and how it is measured (its metrics)."""
