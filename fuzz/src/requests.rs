//! Any bytes as parts of a request: a form, `Range`, `Accept`, a file's path, and a process's output.
#![allow(dead_code, reason = "the binary uses the rest of its modules")]

#[path = "../../src/api/routing/fold.rs"]
mod fold;
#[path = "../../src/api/form/parser.rs"]
mod form;
#[path = "../../src/api/header_syntax.rs"]
mod header_syntax;
#[path = "../../src/utf8.rs"]
mod utf8;

type Form = (Vec<u8>, Vec<form::Item>);

fn parse_form<'a>(boundary: &str, pieces: impl Iterator<Item = &'a [u8]>) -> Option<Form> {
    let (mut parser, mut file, mut fields) = (form::Parser::new(boundary), Vec::new(), Vec::new());
    for piece in pieces {
        parser.push(piece.to_vec().into());
        while let Some(item) = parser.pull().ok()? {
            match item {
                form::Item::File(bytes) => file.extend(bytes),
                field => fields.push(field),
            }
        }
    }
    parser.finish().ok().map(|()| (file, fields))
}

/// The input is a byte for the size of the pieces, a line for the headers, and a body.
pub fn check(input: &[u8]) {
    let Some((&size, rest)) = input.split_first() else {
        return;
    };
    let (line, body) = rest.split_at(memchr::memchr(b'\n', rest).map_or(rest.len(), |at| at + 1));
    let (line, pieces) = (
        String::from_utf8_lossy(line),
        body.chunks(usize::from(size) + 1),
    );
    let line = line.trim_end();

    if let Ok(Some(boundary)) = form::boundary(line) {
        let whole = parse_form(boundary, [body].into_iter());
        assert_eq!(whole, parse_form(boundary, pieces.clone()));
    }
    for size in [0, size.into(), u64::MAX] {
        let range = header_syntax::range(line, size);
        assert!(range.is_none_or(|range| range.is_empty() || range.end <= size));
    }
    assert!(header_syntax::weight(line, "application/json") >= 0.0);
    if let Some(folded) = fold::fold_path(line) {
        assert_eq!(fold::fold_path(&folded), None, "{line:?} became {folded:?}");
    }
    let mut decoder = utf8::Decoder::default();
    let decoded: String = pieces.map(|piece| decoder.push(piece.into())).collect();
    assert_eq!(decoded + &decoder.finish(), String::from_utf8_lossy(body));
}
