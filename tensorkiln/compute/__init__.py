"""What the text and vision encoders share: devices, fast products, and measuring agreement."""
