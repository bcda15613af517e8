"""What a sum, a norm and a cast look like: one description of each, whoever placed the sum."""
