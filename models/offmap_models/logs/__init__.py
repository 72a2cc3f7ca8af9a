"""Reading logged episodes, whatever wrote them."""
