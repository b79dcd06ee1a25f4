"""The built-in models. Each is the one function of the file that bears its name."""
