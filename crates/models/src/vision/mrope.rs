//! M-RoPE's positions. An image's tokens share one time, and the image counts for its longer side.

use std::ops::Range;

use sconce_ops::Position;

use super::Image;

/// The positions of the tokens at these indices, in a sequence that has these images.
pub fn positions(images: &[Image], indices: Range<usize>) -> impl Iterator<Item = Position> {
    let (mut images, mut saved) = (images.iter().peekable(), 0);
    indices.map(move |index| {
        while let Some((rows, columns)) =
            images.next_if(|image| image.tokens().end <= index).map(|image| image.grid)
        {
            saved += rows * columns - rows.max(columns);
        }
        let position = match images.peek().filter(|image| image.start <= index) {
            Some(image) => {
                let (time, within, columns) = (image.start - saved, index - image.start, image.grid.1);
                [time, time + within / columns, time + within % columns]
            }
            None => [index - saved; 3],
        };
        position.map(|part| part as u32)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_counts_for_its_longer_side_from_wherever_a_chunk_begins() {
        let image = |start, grid| Image { start, grid, pixels: &[] };
        let images = [image(1, (2, 3)), image(8, (2, 1))];
        let first = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]];
        let expected = [&[[0; 3]][..], &first, &[[4; 3], [5, 5, 5], [5, 6, 5], [7; 3], [8; 3]]].concat();
        for start in 0..expected.len() {
            assert_eq!(Vec::from_iter(positions(&images, start..expected.len())), expected[start..]);
        }
    }
}
