"""The jobs. Each is a function of `sparkhf`, a command of the CLI, and a script in the repository's jobs/."""
