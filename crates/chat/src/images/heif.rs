//! The container of AVIF files (ISO/IEC 23008-12): items, their properties and the references between them.
//!
//! The crates that read it either leave out rotation or misread grids, and phones write both.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

const CUT_OFF: &str = "it is cut off";
const MAX_ENTRIES: u64 = 1 << 14;

type Kind = [u8; 4];

/// Reads numbers with the most significant byte first.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: u64) -> Result<&'a [u8]> {
        self.0.split_off(..usize::try_from(count)?).context(CUT_OFF)
    }

    pub fn number(&mut self, bytes: u64) -> Result<u64> {
        Ok(self.bytes(bytes)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn count(&mut self, bytes: u64) -> Result<u64> {
        Some(self.number(bytes)?).filter(|&count| count <= MAX_ENTRIES).context("it has too many parts")
    }

    /// Reads the version and the flags of a full box.
    fn version(&mut self) -> Result<(u64, u64)> {
        Ok((self.number(1)?, self.number(3)?))
    }

    fn boxes(mut self) -> Result<Vec<(Kind, Self)>> {
        let mut boxes = Vec::new();
        // Phones append a video to a motion photo, which need not be a box.
        while let (Ok(size), Ok(kind), true) =
            (self.number(4), self.bytes(4), boxes.len() as u64 <= MAX_ENTRIES)
        {
            let length = match size {
                0 => Some(self.0.len() as u64),
                1 => self.number(8)?.checked_sub(16),
                _ => size.checked_sub(8),
            };
            let Some(Ok(contents)) = length.map(|length| self.bytes(length)) else { break };
            boxes.push((kind.try_into()?, Self(contents)));
        }
        Ok(boxes)
    }
}

fn find<'a>(boxes: &[(Kind, Reader<'a>)], kind: &Kind) -> Option<Reader<'a>> {
    boxes.iter().find(|(own, _)| own == kind).map(|&(_, contents)| contents)
}

/// Whether the file's `ftyp` box lists one of these brands.
pub fn has_brand(file: &[u8], brands: &[&Kind]) -> bool {
    let listed = Reader(file)
        .boxes()
        .ok()
        .filter(|_| file.get(4..8) == Some(b"ftyp"))
        .and_then(|boxes| find(&boxes, b"ftyp"));
    listed.is_some_and(|listed| listed.0.as_chunks().0.iter().any(|brand| brands.contains(&brand)))
}

#[derive(Default)]
pub struct Item<'a> {
    pub kind: Kind,
    extents: Vec<&'a [u8]>,
    properties: Vec<(Kind, Reader<'a>)>,
    /// The kind of each reference and the item that it leads to, in order.
    pub references: Vec<(Kind, u64)>,
}

impl<'a> Item<'a> {
    pub fn data(&self) -> Vec<u8> {
        self.extents.concat()
    }

    pub fn properties(&self, kind: &'static Kind) -> impl Iterator<Item = Reader<'a>> {
        self.properties.iter().filter(move |(own, _)| own == kind).map(|&(_, contents)| contents)
    }

    /// The item's width and height.
    pub fn size(&self) -> Result<(u32, u32)> {
        let mut extents = self.properties(b"ispe").next().context("an image has no size")?;
        extents.version()?;
        Ok((extents.number(4)? as u32, extents.number(4)? as u32))
    }
}

pub struct Heif<'a> {
    pub primary: u64,
    pub items: HashMap<u64, Item<'a>>,
}

impl<'a> Heif<'a> {
    pub fn read(file: &'a [u8]) -> Result<Self> {
        let mut meta = find(&Reader(file).boxes()?, b"meta").context("it has no still image")?;
        meta.version()?;
        let boxes = meta.boxes()?;
        let needed = |kind: &Kind| {
            find(&boxes, kind).with_context(|| format!("it has no {} box", kind.escape_ascii()))
        };
        let mut primary = needed(b"pitm")?;
        let id_bytes = if primary.version()?.0 == 0 { 2 } else { 4 };
        let mut heif = Self { primary: primary.number(id_bytes)?, items: HashMap::new() };
        heif.read_kinds(needed(b"iinf")?)?;
        heif.read_places(needed(b"iloc")?, file, find(&boxes, b"idat").map_or(&[], |own| own.0))?;
        heif.read_properties(&needed(b"iprp")?.boxes()?)?;
        find(&boxes, b"iref").map_or(Ok(()), |references| heif.read_references(references)).map(|()| heif)
    }

    pub fn item(&self, id: u64) -> Result<&Item<'a>> {
        self.items.get(&id).context("it lacks one of its images")
    }

    fn read_kinds(&mut self, mut list: Reader) -> Result<()> {
        let count_bytes = if list.version()?.0 == 0 { 2 } else { 4 };
        list.number(count_bytes)?;
        for (_, mut entry) in list.boxes()? {
            let id_bytes = if entry.version()?.0 < 3 { 2 } else { 4 };
            let (id, _protection) = (entry.number(id_bytes)?, entry.number(2)?);
            self.items.entry(id).or_default().kind = entry.bytes(4)?.try_into()?;
        }
        Ok(())
    }

    /// Offsets are into the file, or into the container's `own` data.
    fn read_places(&mut self, mut list: Reader, file: &'a [u8], own: &'a [u8]) -> Result<()> {
        let (version, sizes) = (list.version()?.0, list.number(2)?);
        let [offset_bytes, length_bytes, base_bytes, index_bytes] =
            [12, 8, 4, 0].map(|shift| sizes >> shift & 15);
        let (id_bytes, mut total) = (if version < 2 { 2 } else { 4 }, 0);
        for _ in 0..list.count(id_bytes)? {
            let item = self.items.entry(list.number(id_bytes)?).or_default();
            let source = match if version > 0 { list.number(2)? & 15 } else { 0 } {
                0 => file,
                1 => own,
                _ => bail!("an item is made of other items' bytes"),
            };
            let (_reference, base) = (list.number(2)?, list.number(base_bytes)?);
            for _ in 0..list.count(2)? {
                list.number(if version > 0 { index_bytes } else { 0 })?;
                let (offset, length, mut rest) =
                    (list.number(offset_bytes)?, list.number(length_bytes)?, Reader(source));
                rest.bytes(base.saturating_add(offset))?;
                let extent = if length == 0 { rest.0 } else { rest.bytes(length)? };
                // Tiles that are alike may share their bytes, but not without bound.
                total += extent.len() + 16;
                ensure!(total <= 4 * file.len() + (1 << 20), "its items overlap");
                item.extents.push(extent);
            }
        }
        Ok(())
    }

    fn read_properties(&mut self, boxes: &[(Kind, Reader<'a>)]) -> Result<()> {
        let (all, mut list) =
            find(boxes, b"ipco").zip(find(boxes, b"ipma")).context("its images have no properties")?;
        let (all, (version, flags)) = (all.boxes()?, list.version()?);
        for _ in 0..list.count(4)? {
            let item = self.items.entry(list.number(if version == 0 { 2 } else { 4 })?).or_default();
            for _ in 0..list.number(1)? {
                // The first bit says whether the property is essential, and they count from 1.
                let index = if flags & 1 == 1 { list.number(2)? & 0x7fff } else { list.number(1)? & 0x7f };
                item.properties.extend(all.get((index as usize).wrapping_sub(1)));
            }
        }
        Ok(())
    }

    fn read_references(&mut self, mut list: Reader) -> Result<()> {
        let id_bytes = if list.version()?.0 == 0 { 2 } else { 4 };
        for (kind, mut entry) in list.boxes()? {
            let Some(item) = self.items.get_mut(&entry.number(id_bytes)?) else { continue };
            for _ in 0..entry.count(2)? {
                item.references.push((kind, entry.number(id_bytes)?));
            }
        }
        Ok(())
    }
}
