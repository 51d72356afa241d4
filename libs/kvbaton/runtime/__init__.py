"""How our processes start, log, watch each other and end."""
