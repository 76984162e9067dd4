"""What every layer needs: time, errors, text, setting declarations and the network."""
