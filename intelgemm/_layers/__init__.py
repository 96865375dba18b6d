"""The layers that users call, and the team that runs them."""
