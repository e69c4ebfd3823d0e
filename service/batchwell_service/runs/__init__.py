"""Storing what trainers report about their runs."""
