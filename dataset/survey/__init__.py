"""Looking at files that no job describes yet."""
