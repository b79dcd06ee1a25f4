"""A job: its settings, its workers, the driver that runs them, and what it writes."""
