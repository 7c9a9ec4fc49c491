"""The program that is being recorded, and what is known of its sizes, constants and conditions."""
