"""The sections that any model gets in its report, and the page that holds them."""
