"""The Spark session and the cluster under it: Spark Connect, task slots, file systems and the shared folder."""
