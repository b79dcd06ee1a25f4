"""A model as data: traced from its forward function, and planned into kernel calls."""
