"""The names of what a logged cascade holds. They are a stored format."""

# MLflow keeps this folder under "data". The others lie in it.
CASCADE_FOLDER = "cascade"
RECORD_FILE = "cascade.json"
STUDENT_FOLDER = "student"
# A teacher that is on the hub or at an endpoint has no folder.
TEACHER_FOLDER = "teacher"
