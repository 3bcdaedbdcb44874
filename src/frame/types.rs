//! Walking nested Arrow types.

use arrow_schema::{DataType, FieldRef};

/// The fields of a type's children, in Arrow's order. A dictionary's values have no field.
pub(crate) fn child_fields(data_type: &DataType) -> Vec<&FieldRef> {
    match data_type {
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::ListView(child)
        | DataType::LargeListView(child)
        | DataType::FixedSizeList(child, _)
        | DataType::Map(child, _) => vec![child],
        DataType::Struct(fields) => fields.iter().collect(),
        DataType::Union(fields, _) => fields.iter().map(|(_, field)| field).collect(),
        DataType::RunEndEncoded(ends, values) => vec![ends, values],
        _ => Vec::new(),
    }
}

/// Whether the type, or any that is nested in it, passes `test`.
pub(crate) fn contains(data_type: &DataType, test: &impl Fn(&DataType) -> bool) -> bool {
    test(data_type)
        || matches!(data_type, DataType::Dictionary(_, values) if contains(values, test))
        || child_fields(data_type).into_iter().any(|child| contains(child.data_type(), test))
}
