"""What we need of the event loop and the process. Nothing here knows of models or streams."""
