"""The study behind `attnc sweep`: which tiles win, and what fusing and static lengths are worth."""
