"""The explicit asynchronous tier, in which the program schedules copies, gemms and barriers itself."""

__all__: list[str] = []
