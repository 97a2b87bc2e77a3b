"""The standard benchmark grid. Run its modules from the checkout."""
