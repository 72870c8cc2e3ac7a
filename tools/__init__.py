"""Scripts that publish the project. They are no part of the installed package."""
