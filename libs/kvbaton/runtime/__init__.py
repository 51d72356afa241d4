"""How our processes start, watch each other and end."""
