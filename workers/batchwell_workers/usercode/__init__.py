"""Importing the user's code, the same in every worker, and seeding it."""
