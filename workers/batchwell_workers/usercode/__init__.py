"""Importing the user's code identically in every worker, and seeding its random number generators."""
