"""The settings of the job doctor, which has none. The class's docstring is the job's help."""

from sparkhf.settings.base import Settings


class DoctorSettings(Settings):
    """Reports the versions and devices of the driver and each executor, and the cure for what is wrong."""
