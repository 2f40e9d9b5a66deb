//! A mock HTTP server on the loopback interface, for the hub, reward endpoints and judges.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub struct HttpRequest {
    pub method: String,
    pub path: String,
    /// The header lines, in lower case.
    pub headers: String,
    pub body: Vec<u8>,
}

pub struct MockServer {
    pub url: String,
    requests: Arc<Mutex<Vec<HttpRequest>>>,
}

/// Returns the bytes of an HTTP response. Each line of `headers` must end in CRLF.
pub fn http_response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
    [head.as_bytes(), body].concat()
}

impl MockServer {
    /// Starts a server on a free port. `answer` gets each request, and the number of earlier requests with the same
    /// method and path. It returns the response's bytes.
    pub fn start(answer: impl Fn(&HttpRequest, usize) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let answer = Arc::new(answer);
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read_request(BufReader::new(&stream)) else { continue };
                let mut requests = requests.lock().unwrap();
                let answer = answer.clone();
                let earlier = requests.iter().filter(|r| r.method == request.method && r.path == request.path).count();
                requests.push(request.clone());
                std::thread::spawn(move || stream.write_all(&answer(&request, earlier)));
            }
        });
        server
    }

    /// Returns every request that the server has received so far.
    pub fn requests(&self) -> Vec<HttpRequest> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(mut stream: impl BufRead) -> Option<HttpRequest> {
    let lines: Vec<String> =
        stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut start = lines.first()?.split(' ');
    let headers = lines[1..].join("\n").to_lowercase();
    let length = headers.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = Vec::new();
    stream.take(length.unwrap_or(0)).read_to_end(&mut body).ok()?;
    Some(HttpRequest { method: start.next()?.into(), path: start.next()?.into(), headers, body })
}
