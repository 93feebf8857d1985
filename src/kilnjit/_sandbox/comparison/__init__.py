"""The sandbox side of tuning: compares each candidate's outputs with the reference's, and times the candidates."""
