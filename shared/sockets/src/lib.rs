//! The private Unix sockets that join the services.
