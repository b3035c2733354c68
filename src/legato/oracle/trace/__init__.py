"""Records one decode step on every SM, and shows where its time goes."""
