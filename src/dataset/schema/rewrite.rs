//! Changing parts of nested types and arrays.

use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_schema::{DataType, Field};

use crate::error::Result;
use crate::frame::types::{child_fields, contains};

/// Names a part of a column: the column's name, and the child to take at each level.
pub(in crate::dataset) type Part = (String, Vec<usize>);

/// `parent` with other children, which are as many as [`child_fields`] gives.
pub(super) fn with_children(parent: &DataType, children: Vec<Field>) -> DataType {
    let mut children = children.into_iter().map(Arc::new);
    let mut next = || children.next().expect("as many children as before");
    match parent {
        DataType::List(_) => DataType::List(next()),
        DataType::LargeList(_) => DataType::LargeList(next()),
        DataType::ListView(_) => DataType::ListView(next()),
        DataType::LargeListView(_) => DataType::LargeListView(next()),
        DataType::FixedSizeList(_, len) => DataType::FixedSizeList(next(), *len),
        DataType::Map(_, sorted) => DataType::Map(next(), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|_| next()).collect()),
        DataType::Union(fields, mode) => {
            DataType::Union(fields.iter().map(|(id, _)| (id, next())).collect(), *mode)
        }
        DataType::RunEndEncoded(..) => DataType::RunEndEncoded(next(), next()),
        leaf => leaf.clone(),
    }
}

/// Gives each leaf of `field` the type that `change` returns, in depth-first order. A dictionary is
/// a leaf.
pub(in crate::dataset) fn map_leaves(
    field: &Field,
    change: &mut impl FnMut(&Field) -> DataType,
) -> Field {
    map_parts(field, &mut |_, leaf| change(leaf))
}

/// The same, and says where each leaf is.
pub(super) fn map_parts(
    field: &Field,
    change: &mut impl FnMut(&Part, &Field) -> DataType,
) -> Field {
    fn walk(
        field: &Field,
        part: &mut Part,
        change: &mut impl FnMut(&Part, &Field) -> DataType,
    ) -> Field {
        let children = child_fields(field.data_type());
        if children.is_empty() {
            return field.clone().with_data_type(change(part, field));
        }
        let children = children
            .into_iter()
            .enumerate()
            .map(|(index, child)| descend(part, index, |part| walk(child, part, change)));
        field.clone().with_data_type(with_children(field.data_type(), children.collect()))
    }
    walk(field, &mut (field.name().clone(), Vec::new()), change)
}

/// Replaces each outermost dictionary in `array` with what `change` returns for it and its field.
pub(in crate::dataset) fn map_dictionaries(
    field: &Field,
    array: &ArrayRef,
    change: &mut impl FnMut(&Part, &Field, &ArrayRef) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    fn walk(
        field: &Field,
        array: &ArrayRef,
        part: &mut Part,
        change: &mut impl FnMut(&Part, &Field, &ArrayRef) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        match field.data_type() {
            DataType::Dictionary(..) => return change(part, field, array),
            other if !contains(other, &|inner| matches!(inner, DataType::Dictionary(..))) => {
                return Ok(array.clone());
            }
            _ => {}
        }
        let data = array.to_data();
        let (mut fields, mut children) = (Vec::new(), Vec::new());
        for (index, (child, data)) in
            child_fields(field.data_type()).into_iter().zip(data.child_data()).enumerate()
        {
            let changed =
                descend(part, index, |part| walk(child, &make_array(data.clone()), part, change))?;
            fields.push(Field::clone(child).with_data_type(changed.data_type().clone()));
            children.push(changed.to_data());
        }
        let data_type = with_children(field.data_type(), fields);
        Ok(make_array(data.into_builder().data_type(data_type).child_data(children).build()?))
    }
    walk(field, array, &mut (field.name().clone(), Vec::new()), change)
}

fn descend<R>(part: &mut Part, child: usize, visit: impl FnOnce(&mut Part) -> R) -> R {
    part.1.push(child);
    let result = visit(part);
    part.1.pop();
    result
}
