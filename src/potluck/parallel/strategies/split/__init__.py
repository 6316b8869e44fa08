"""Strategy `split`: consecutive layers on different devices."""
