"""Who is who, as the capture shows it. The resolvers guess from these facts, and the checker judges by them."""
