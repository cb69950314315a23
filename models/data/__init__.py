"""From users' tables to clean columns."""
