"""The backend for Vastai's VACC cards, for graphport."""
