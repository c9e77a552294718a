"""The tasks that come with sparkhf, one in each file. `sparkhf.tasks.TASKS` lists them."""
