//! Fetching a metrics or health page.

/// Fetches a page over HTTP/1.0, with its status line and headers.
pub fn http_get(address: (&str, u16), path: &str) -> String {
    use std::io::{Read, Write};
    let (mut stream, mut page) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut page)).unwrap();
    page
}
