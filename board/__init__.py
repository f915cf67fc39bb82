"""The machine: its SoC, memory, heat, serial ports and service manager."""
