//! The destination's side of a pass.

use std::io;

use berth_shared::transfer::{Begin, Empty, Header, item::Kind, request};

use super::{
    extents::Content,
    fetch::{Fetcher, Wanted},
    link::{ReceiverLink, malformed},
    room::Room,
    tree_writer,
};
pub use super::{fetch::Progress, stamps::StampTable};

pub struct Pass<'a> {
    pub is_last: bool,
    pub stamps: &'a StampTable,
    pub room: &'a mut Room,
    pub progress: &'a Progress,
}

#[derive(Debug, PartialEq)]
pub enum Received {
    /// It is written, and not yet flushed.
    All,
    /// The room did not suffice. The sender says that its content takes this much.
    TooLarge(u64),
}

pub fn receive(mut link: ReceiverLink, content: Content, pass: Pass) -> io::Result<Received> {
    let mut fetcher = Fetcher::new(&mut link, pass.room, pass.progress);
    fetcher.request(request::Kind::Begin(Begin { is_last: pass.is_last }))?;
    let Kind::Header(Header { blocks_bytes }) = fetcher.link.receive_item()? else {
        return Err(malformed("no header"));
    };
    let declared_bytes = match (content, blocks_bytes) {
        (Content::Tree(top), None) => tree_writer::receive(&mut fetcher, top, pass.stamps)?,
        (Content::Blocks(extents), Some(size)) => {
            if size > extents.size()? {
                return Ok(Received::TooLarge(size));
            }
            let blocks = Wanted { position: 0, extents, size, is_new: false };
            fetcher.fetch(&[blocks], request::Kind::Finish(Empty {}), |_, _, _| Ok(()))?;
            size
        }
        _ => return Err(malformed("a tree for blocks, or blocks for a tree")),
    };
    if !matches!(fetcher.link.receive_item()?, Kind::Finished(_)) {
        return Err(malformed("no end"));
    }
    Ok(if fetcher.room.is_exceeded { Received::TooLarge(declared_bytes) } else { Received::All })
}
