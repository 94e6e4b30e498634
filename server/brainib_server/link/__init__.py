"""The Flower SuperLink: its process, the gateway in front of it, and the ``Grid`` that reaches it."""
