# Each depth counts as often as SSD reaches it, out to 2K.
name: ssd
