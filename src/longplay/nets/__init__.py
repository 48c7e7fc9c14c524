"""Network layers and history encoders."""
