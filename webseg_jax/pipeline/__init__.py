"""The stage graph that a recipe builds, and the code that executes, stores and reports it."""
