"""Steps requests through one model: the scheduler, its jobs and the idle work."""
