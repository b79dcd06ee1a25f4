"""`slotrain serve`: a supervisor that follows a run's updates, and processes that answer HTTP."""
