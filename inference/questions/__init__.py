"""What analysts ask of a fit: functions of its parameters, and tests of its terms."""
