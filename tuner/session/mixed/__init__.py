"""The run of a network of which some parts are left to its own framework."""
