"""What became of a sample. The numbers are part of the run folder's format."""

from enum import IntEnum


class Status(IntEnum):
    MISCLASSIFIED = 0
    BROKEN = 1
    UNBROKEN = 2
    UNFINISHED = 3
    ERROR = 4
